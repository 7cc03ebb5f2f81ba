"""Geolocation: the model names country, region, city and coordinates. See docs/tasks.md."""

from vlm_rl.envs.geospot.env import GeoSpotEnv

__all__ = ["GeoSpotEnv"]
