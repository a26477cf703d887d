//! Has the C compiler check every size, offset and value against the installed headers.

use std::{
    fmt::Write as _,
    io::Write as _,
    process::{Command, Stdio},
};

/// A structure's name and size, and the name, offset and size of each field.
pub type Layout = (&'static str, usize, &'static [(&'static str, usize, usize)]);

const HEADERS: &str =
    "fabric fi_atomic fi_cm fi_collective fi_tagged providers/fi_log providers/fi_prov";

#[test]
#[ignore = "needs libfabric's headers; `cargo xtask mpi` runs it"]
fn definitions_match_the_headers() {
    let mut source = String::new();
    for header in HEADERS.split(' ') {
        writeln!(source, "#include <rdma/{header}.h>").unwrap();
    }
    let mut assert =
        |fact: String| writeln!(source, "_Static_assert({fact}, \"{fact}\");").unwrap();
    for (name, value) in super::VALUES {
        assert(format!("{name} == {value}ull"));
    }
    for (name, size, fields) in super::structs::LAYOUTS.iter().chain(super::tables::LAYOUTS) {
        assert(format!("sizeof(struct {name}) >= {size}"));
        for (field, offset, size) in *fields {
            let field = field.trim_start_matches("r#");
            assert(format!("offsetof(struct {name}, {field}) == {offset}"));
            assert(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
    }
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped());
    let mut compiler = compiler.spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success());
}
