"""The host side that all ops share: checks, dispatch and launching."""
