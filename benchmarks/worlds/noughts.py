"""Noughts and crosses against an opponent who plays at random."""

from functools import cache

import numpy as np

import offrl

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
Board = tuple[int, ...]  # 1 for ours, -1 for the opponent's, who plays at random.
EMPTY: Board = (0,) * 9


def move(board: Board, cell: int, side: int) -> Board:
    return (*board[:cell], side, *board[cell + 1 :])


def result(board: Board) -> int | None:
    """1 for a win, -1 for a loss, 0 for a draw, and None while the game goes on."""
    won = [board[a] for a, b, c in LINES if board[a] == board[b] == board[c] != 0]
    return won[0] if won else None if 0 in board else 0


def free(board: Board) -> list[int]:
    return [cell for cell in range(9) if not board[cell]]


def planes(board: Board) -> np.ndarray:
    return np.reshape(board, (1, 3, 3)) == np.reshape([1, -1], (2, 1, 1))


def random_games(games: int, seed: int) -> offrl.Dataset:
    random, rows = np.random.default_rng(seed), []
    for _ in range(games):
        board = EMPTY
        while result(board) is None:
            before, cell = board, random.choice(free(board))
            board = move(board, cell, 1)
            if result(board) is None:
                board = move(board, random.choice(free(board)), -1)
            rows.append((planes(before), cell, result(board) or 0, result(board) is not None, np.equal(before, 0)))
    names = ("observations", "actions", "rewards", "terminals", "action_masks")
    return offrl.Dataset.from_arrays(**dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))


def exact_value(policy: offrl.Policy) -> float:
    """Wins less losses a game."""

    @cache
    def value(board: Board, side: int) -> float:
        if (outcome := result(board)) is not None:
            return outcome
        cells = policy.predict(planes(board)[None], np.equal([board], 0)) if side == 1 else free(board)
        return float(np.mean([value(move(board, cell, side), -side) for cell in cells]))

    return value(EMPTY, 1)
