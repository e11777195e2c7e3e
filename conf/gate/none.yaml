# @package _global_
gate: null
