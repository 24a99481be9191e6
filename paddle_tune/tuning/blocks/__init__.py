"""The last stage of a model's tune: its GEMMs' configs are chosen by the time of a whole block."""
