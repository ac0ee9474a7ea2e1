"""Devices, events and memory."""
