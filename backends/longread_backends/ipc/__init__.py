"""Child processes: their message transport and their supervision."""
