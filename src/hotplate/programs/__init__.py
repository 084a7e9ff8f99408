"""Compiled code for one kind of block, with the block's weights as its arguments.

Start at `block.BlockRunner.run`, which is all that a warm call runs through. On a miss it asks
`program_cache.ProgramCache`, whose `finder` loads a program and whose `builder` compiles one.
docs/internals/programs.md has the whole path.
"""
