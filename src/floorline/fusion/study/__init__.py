"""DecodeBench's validation study: collecting its timings and counters, and judging them."""
