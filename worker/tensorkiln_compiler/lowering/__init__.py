"""From a scheduled kernel to what a code generator takes, around the faults of TVM's passes."""
