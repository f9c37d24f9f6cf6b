"""Text that a shell or a scheduler would rewrite."""

AWKWARD = """a b, 'c' "d" $HOME $$ ${app_id} ${local_rank} [red] :smile: #e"""
