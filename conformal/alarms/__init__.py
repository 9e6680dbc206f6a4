"""Anytime-valid alarms, with a bounded rate of false alarms."""
