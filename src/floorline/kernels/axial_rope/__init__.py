"""A norm and a rotary embedding along three axes, in one pass, for the LTX-2.5 decoder."""
