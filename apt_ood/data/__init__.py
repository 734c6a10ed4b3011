"""Folders, lists and class names; photos, their features and the cache."""
