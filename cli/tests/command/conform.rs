use crate::{run, weft};

#[test]
fn the_last_line_counts_the_cases_that_ran_on_the_selected_provider() {
    let text = run(&mut weft("shm", "conform truncat")).text();
    let (cases, summary) = text.trim_end().rsplit_once('\n').unwrap();
    let count = cases.lines().filter(|line| line.contains("shm::")).count();
    assert!(count > 0 && !cases.contains("tcp::"), "{text}");
    assert_eq!(summary, format!("{count} passed, 0 failed, 0 skipped"));
}
