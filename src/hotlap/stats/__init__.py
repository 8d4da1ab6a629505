"""Statistics on timings, in plain numbers."""
