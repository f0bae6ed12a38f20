"""Ready configs, shipped as YAML files beside this module."""
