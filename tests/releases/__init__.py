"""What earlier releases stored, and the script that makes more."""
