"""What a policy does, and to whom: the features that drive it, and a few short rules that come near it."""
