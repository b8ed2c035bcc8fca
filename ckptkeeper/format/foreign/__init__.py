"""Reading what others wrote: stock Orbax, Flax and safetensors."""
