"""What looks at a program from outside: explain, autotune and the command line."""
