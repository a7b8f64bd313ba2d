"""Model runners, which execute the batches that the scheduler builds."""
