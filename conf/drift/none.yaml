# @package _global_
drift: null
