"""Settings, from keywords, config files, flags and the environment."""

from ckptkeeper.config.files import read_environment

__all__ = ["read_environment"]
