"""What all training stages share, around the loop that TRL and the Transformers Trainer own."""
