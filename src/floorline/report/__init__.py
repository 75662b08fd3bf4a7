"""Tables, plots and pages made from records. Nothing here runs a kernel."""
