"""Runs that can be stopped and resumed, and the files that they write."""
