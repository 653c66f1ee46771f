"""Scenarios from the launch scripts and configs of training frameworks."""
