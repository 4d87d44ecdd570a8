//! Writes `shmem_typed.h`.

use std::collections::HashSet;

use heck::ToShoutySnakeCase;

use crate::table::{Family, Routine};

const WIDTH: usize = 100;
const OPENING: &str = "\
/* The routines that exist for many types. shmem.h includes this, and says what they do.
 *
 * It is made from routines.txt in uvm's source. Change that, and not this. */
";

pub(crate) fn declarations(families: &[Family]) -> String {
    let mut text = OPENING.to_owned();
    text.extend(families.iter().map(prototypes));
    text += "\n#ifdef UVM_SHMEM_HAS_GENERICS\n";
    text.extend(families.iter().filter(|family| family.is_generic).map(generics));
    text + "\n#endif\n"
}

fn prototypes(family: &Family) -> String {
    let mut text = format!("\n/* {} */\n#define UVM_SHMEM_DECLARE(NAME, TYPE)", family.title);
    for (prefix, context) in family.forms() {
        for Routine { output, name, parameters, .. } in &family.routines {
            let name = name.replace("NAME", "##NAME##");
            let name = name.trim_end_matches('#');
            let prototype = format!("{output} {prefix}{name}({context}{parameters});");
            text += " \\\n";
            text += &fill(prototype.split_inclusive(", "), "    ", "\\\n        ");
        }
    }
    let uses = family.types.iter().map(|it| format!("UVM_SHMEM_DECLARE({}, {}) ", it.name, it.c));
    format!("{text}\n{}\n#undef UVM_SHMEM_DECLARE\n", fill(uses, "", "\n"))
}

fn generics(family: &Family) -> String {
    let list = format!("UVM_SHMEM_{}", family.title.to_shouty_snake_case());
    // `_Generic` refuses a type that it has already been given under another name.
    let mut seen = HashSet::new();
    let distinct = family.types.iter().filter(|it| seen.insert(it.rust));
    let choices = distinct.map(|it| format!("{}: pre##{}##post, ", it.c, it.name));
    let choices = fill(choices, "    ", "\\\n    ");
    let mut text = format!("\n#define {list}(pre, post) \\\n{}\n", choices.trim_end_matches(','));
    for routine in &family.routines {
        let post = routine.name.trim_start_matches("NAME");
        let by = match (family.has_contexts, routine.takes_team()) {
            (true, _) => "AFTER_ANY_CTX",
            (false, true) => "BY_SECOND",
            (false, false) => "BY_FIRST",
        };
        let definition = [
            format!("#define shmem{post}(...) "),
            format!("UVM_SHMEM_{by}({list}, "),
            format!("{post}, __VA_ARGS__, ~)(__VA_ARGS__)"),
        ];
        text += &(fill(definition, "", "\\\n    ") + "\n");
    }
    text
}

/// Puts `pieces`, which end in spaces, after `start`, with a `line_break` wherever a line is full.
fn fill(pieces: impl IntoIterator<Item: AsRef<str>>, start: &str, line_break: &str) -> String {
    let mut text = start.to_owned();
    for piece in pieces {
        let line = text.rsplit('\n').next().unwrap_or_default();
        if line.len() + piece.as_ref().len() > WIDTH - " \\".len() {
            text += line_break;
        }
        text += piece.as_ref();
    }
    text.trim_end().replace(" \n", "\n")
}
