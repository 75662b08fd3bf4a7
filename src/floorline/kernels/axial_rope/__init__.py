"""A norm and a rotary embedding along three axes, in one pass, for diffusion models."""
