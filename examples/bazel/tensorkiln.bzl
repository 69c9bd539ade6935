"""A rule that compiles a model with the `tensorkiln` command on the PATH."""

def _tensorkiln_library(ctx):
    library = ctx.actions.declare_file(ctx.label.name + ".so")
    report = ctx.actions.declare_file(ctx.label.name + ".html")
    arguments = ctx.actions.args()
    arguments.add("compile", ctx.file.model)
    arguments.add("--target", ctx.attr.target)
    arguments.add_all(ctx.files.spec, before_each = "--spec")
    arguments.add_all(ctx.attr.options)
    arguments.add_all(["--quiet", "-o", library, "--report", report])
    ctx.actions.run(
        executable = "tensorkiln",
        arguments = [arguments],
        inputs = [ctx.file.model] + ctx.files.data + ctx.files.spec,
        outputs = [library, report],
        mnemonic = "TensorKiln",
        progress_message = "Compiling %s for %s" % (ctx.file.model.short_path, ctx.attr.target),
        use_default_shell_env = True,
        execution_requirements = {"requires-network": "1"},
    )
    return [
        DefaultInfo(files = depset([library]), runfiles = ctx.runfiles([library])),
        OutputGroupInfo(report = depset([report])),
    ]

tensorkiln_library = rule(
    implementation = _tensorkiln_library,
    attrs = {
        "model": attr.label(allow_single_file = True, mandatory = True),
        "data": attr.label_list(allow_files = True, doc = "The files that hold the model's weights"),
        "target": attr.string(mandatory = True),
        "spec": attr.label(allow_single_file = True),
        "options": attr.string_list(doc = "More flags for `tensorkiln compile`"),
    },
)
