"""Measurements of what a trained world model represents."""
