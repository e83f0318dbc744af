"""Finding a Gymnasium environment, and making instances of it."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import gymnasium

from offrl.errors import ConfigError, OffrlError

logger = logging.getLogger(__name__)

Env = gymnasium.Env[Any, Any]

# In these packages no argument names a file or a module.
_SELF_CONTAINED = ("gymnasium.envs.toy_text.", "gymnasium.envs.classic_control.", "gymnasium.envs.box2d.")
_REACHES_OUT = re.compile(r"gui|display|headless|window|screen|viewer|show|visual|video|record|save|log|file|port")
_WATCHERS = ("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering")


@dataclass(frozen=True)
class Environment:
    """A way to make an environment. ``id`` is its registered name, unless a factory may have altered it."""

    name: str
    factory: Callable[[], Env]
    id: str | None = None

    @contextmanager
    def instances(self, count: int) -> Iterator[list[Env]]:
        """Up to ``count`` that can be stepped side by side. A lone one may be shared, and is left open."""
        if count == 1:
            yield [self._lone]
            return
        with ExitStack() as closing:
            made: list[Env] = []
            while len(made) < count:
                env = self._make()
                if any(_core(env) is _core(other) for other in made):
                    closing.pop_all()
                    break
                made.append(env)
                closing.callback(getattr(env, "close", lambda: None))
            yield made

    @cached_property
    def _lone(self) -> Env:
        return self._make()

    def _make(self) -> Env:
        with blaming(f"Cannot make {self.name}"):
            env = self.factory()
        if not all(hasattr(env, name) for name in ("reset", "step", "action_space")):
            raise ConfigError(f"{self.name} gave a {type(env).__name__}. It must give one Gymnasium environment.")
        if not isinstance(env.action_space, gymnasium.spaces.Discrete):
            raise ConfigError(
                f"{self.name} has the action space {env.action_space}, and offrl needs a Discrete one. "
                "Wrap it in a function of your own, and give that as --env-factory MODULE:FUNCTION."
            )
        return env


def given_environment(env: str | Env | Callable[[], Env] | None, factory: str | None = None) -> Environment | None:
    """What the user named: an id in any of Gymnasium's forms, an instance, a function, or MODULE:FUNCTION."""
    if factory is not None:
        return Environment(factory, _imported(factory))
    if env is None:
        return None
    if isinstance(env, str):
        return _typed(env.strip())
    if callable(env):
        return Environment(getattr(env, "__name__", "the environment"), env)
    return Environment(type(_core(env)).__name__, lambda: env)


def logged_environment(env_id: str | None, setup: str | None = None) -> Environment | None:
    """The environment that a file names, if it can be played. Such a name is looked up and never imported."""
    if env_id is None:
        return None
    if env_id not in gymnasium.registry:
        logger.info("The log names the environment %r, which is not registered; --env-factory can supply it.", env_id)
        return None
    environment = Environment(env_id, partial(_as_logged, env_id, setup or "{}"), env_id)
    try:
        with environment.instances(2):
            return environment
    except OffrlError as error:
        logger.warning("The log's environment is not used. %s", error)
        return None


def _as_logged(env_id: str, setup: str) -> Env:
    """With the arguments and time limit of a stranger's file, which must open no window, file or module."""
    spec, logged, remedy = gymnasium.registry[env_id], json.loads(setup), "To play it, make it with --env-factory."
    kwargs = {name: value for name, value in (logged.get("kwargs") or {}).items() if "render" not in name.lower()}
    kwargs = {name: value for name, value in kwargs.items() if name not in spec.kwargs or value != spec.kwargs[name]}
    for name, value in {} if str(spec.entry_point).startswith(_SELF_CONTAINED) else kwargs.items():
        if _REACHES_OUT.search(name.lower()) or '"' in json.dumps(value):  # Text, at any depth.
            raise ConfigError(f"Its argument {name!r} could open a window, a file or a module. {remedy}")
    spec = replace(spec, max_episode_steps=logged.get("max_episode_steps", spec.max_episode_steps))
    env = gymnasium.make(spec, **kwargs)
    own = [(wrapper.name, wrapper.kwargs) for wrapper in (env.spec or spec).additional_wrappers]
    for wrapper in logged.get("additional_wrappers") or ():
        if wrapper["name"] not in _WATCHERS and (wrapper["name"], wrapper["kwargs"]) not in own:
            env.close()
            raise ConfigError(f"Its wrapper {wrapper['name']!r} cannot be rebuilt without importing it. {remedy}")
    return env


@contextmanager
def blaming(context: str) -> Iterator[None]:
    """An environment is the user's code, and may raise anything. What it prints must not mix with a result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except OffrlError:
        raise
    except Exception as error:
        raise ConfigError(f"{context}: {type(error).__name__}: {error}") from error


def _core(env: Env) -> Env:
    return getattr(env, "unwrapped", env)


def _typed(text: str) -> Environment:
    module, _, env_id = text.rpartition(":")
    with blaming(f"Cannot make {text}"):
        if module:
            _import(module)
        if env_id not in gymnasium.registry:  # Gymnasium no longer runs the plugins of installed packages itself.
            for plugin in entry_points(group="gymnasium.envs", name=env_id.partition("/")[0]):
                plugin.load()()
    return Environment(env_id, partial(gymnasium.make, env_id), env_id)


def _imported(factory: str) -> Any:
    module, _, function = factory.strip().rpartition(":")
    if not module or not function:
        raise ConfigError(f"--env-factory must be MODULE:FUNCTION, such as my_envs:make; got {factory!r}.")
    with blaming(f"Cannot import --env-factory {factory} from the current folder or the installed packages"):
        return reduce(getattr, function.split("."), _import(module))


def _import(module: str) -> Any:
    """Also from the current folder, which a console script does not search, or from a .py file's own."""
    path = Path(module)
    folder, module = (path.parent.resolve(), path.stem) if path.suffix == ".py" else (Path.cwd(), module)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    return import_module(module)
