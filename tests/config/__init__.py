"""Configs as plain values."""
