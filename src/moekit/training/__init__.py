"""Pre-training, supervised fine-tuning (SFT) and direct preference optimisation (DPO).

`api` validates the options (`args`) and builds a `TrainingPlan` (`plan`), which tokenizes the data
and checks the memory before any weights are fetched. `Trainer` (`trainer`) then runs the loop.
"""
