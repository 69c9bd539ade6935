"""Runs and times libraries on this machine."""
