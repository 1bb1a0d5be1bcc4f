"""Faster pooling heads for the models of other libraries."""
