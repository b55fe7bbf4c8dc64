"""Distributed training: launcher detection, rendezvous, the process group, failure detection and stop signals.

`process_group.init_distributed` is the entry point. `launchers.detect_launcher` reads the launcher's environment
variables, and `nccl_environment.set_nccl_and_gloo_variables` sets the NCCL and gloo environment variables.
"""
