"""A planetary rover that must reach a target before its battery or its steps run out."""
