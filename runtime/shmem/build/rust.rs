//! Writes the functions that the library exports.

use crate::table::{Family, Routine, Type};

pub(crate) fn functions(families: &[Family]) -> String {
    let mut text = String::new();
    for family in families {
        for element in &family.types {
            text += &format!("const _: () = {{\ntype T = {};\n", element.rust);
            for routine in family.routines.iter().filter(|it| rust_can_define(it, element)) {
                text.extend(family.forms().iter().map(|&form| function(routine, element, form)));
            }
            text += "};\n";
        }
    }
    text
}

/// Rust cannot pass a `long double` by value, so `shmem.h` defines the routines that do.
fn rust_can_define(routine: &Routine, element: &Type) -> bool {
    element.c != "long double" || routine.output != "TYPE" && !routine.parameters.contains("TYPE v")
}

fn function(routine: &Routine, element: &Type, (prefix, context): (&str, &str)) -> String {
    let Routine { output, name, parameters, expression } = routine;
    let parameters: Vec<_> = format!("{context}{parameters}").split(", ").map(parameter).collect();
    let default = if context.is_empty() { "let ctx = Context::DEFAULT;" } else { "" };
    let finish = if routine.takes_team() { "status_on(team, " } else { "or_abort(" };
    let returns = if *output == "void" { "" } else { &format!("-> {}", translate(output)) };
    format!(
        "#[unsafe(no_mangle)]\nunsafe extern \"C\" fn {prefix}{}({}) {returns} {{\n\
         {default} {finish}{expression})\n}}\n",
        name.replace("NAME", element.name),
        parameters.join(", "),
    )
}

fn parameter(c: &str) -> String {
    match c.split(' ').collect::<Vec<_>>()[..] {
        ["const", base, name] => format!("{}: *const {}", &name[1..], translate(base)),
        [.., base, name] => match name.strip_prefix('*') {
            Some(name) => format!("{name}: *mut {}", translate(base)),
            None => format!("{name}: {}", translate(base)),
        },
        _ => panic!("routines.txt: {c:?} is not a parameter"),
    }
}

fn translate(c: &str) -> &'static str {
    match c {
        "TYPE" => "T",
        "int" => "c_int",
        "long" => "c_long",
        "uint64_t" => "u64",
        "size_t" => "usize",
        "ptrdiff_t" => "isize",
        "shmem_ctx_t" => "Context",
        "shmem_team_t" => "Team",
        _ => panic!("routines.txt: the C type {c:?} has no Rust type"),
    }
}
