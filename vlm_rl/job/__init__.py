"""How a job starts: its ranks, and the objects that its settings stand for."""
