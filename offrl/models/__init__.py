"""Batch to return distributions: encoders and heads."""
