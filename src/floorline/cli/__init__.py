"""One small module per command: parse, call, print. Commands import their work late, to keep --help quick."""
