"""Turns conversations into tokens and loss masks."""
