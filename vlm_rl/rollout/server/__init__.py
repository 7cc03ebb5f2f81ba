"""What every inference server needs. Servers are spoken to over HTTP, so this environment needs none installed."""
