"""What accelerator nodes cost, who pays, and what could be saved."""
