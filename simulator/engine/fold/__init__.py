"""Folding: finds the ranks, channels and links that behave alike, and keeps one of each class."""
