"""Throughput benchmarks, and the roofline that the hardware sets for them."""
