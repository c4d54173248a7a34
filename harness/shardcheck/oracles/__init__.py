"""What a run is checked against. Each oracle implements `record.oracle.Oracle`."""
