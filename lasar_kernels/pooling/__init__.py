"""Streaming attention pooling over the frames of an episode."""
