use pinhold_testkit::{alone, assert_says, refuse_system_calls};

use crate::support::{check, json, pinhold, text, with_memlock};

#[test]
fn says_the_same_to_people_and_to_programs() {
    let (report, words) = (json(&mut pinhold("doctor")), text(&mut pinhold("doctor")));
    for name in ["memlock", "rdma", "io_uring", "userfaultfd", "numa", "huge_pages", "shm"] {
        let (check, line) = (check(&report, name), words.lines().find(|l| l.starts_with(name)));
        assert_eq!(line.unwrap().split_whitespace().nth(1), check["status"].as_str());
        assert_eq!(check["status"] == "ok", check["fix"].is_null(), "{check}");
        assert_says(&words, check["fix"].as_str().unwrap_or_default());
    }
}

#[test]
fn names_what_a_container_refuses() {
    alone(|| {
        refuse_system_calls(&[libc::SYS_io_uring_setup, libc::SYS_userfaultfd, libc::SYS_mbind]);
        let report = json(&mut pinhold("doctor"));
        for name in ["io_uring", "userfaultfd"] {
            assert_eq!(check(&report, name)["status"], "missing");
            assert_says(&check(&report, name)["fix"], "seccomp");
        }
        assert_eq!(check(&report, "numa")["facts"]["mbind"], false);
        assert_says(&text(&mut pinhold("doctor")), "will fall back to");
    });
}

#[test]
fn reports_the_memlock_limit_that_applies() {
    for (limit, status) in [(64 << 10, "limited"), (0, "missing")] {
        let report = json(with_memlock(&mut pinhold("doctor"), limit));
        let memlock = check(&report, "memlock");
        assert_eq!(memlock["status"], status);
        assert_eq!(memlock["facts"]["budget_bytes"], limit / 4 * 3);
        assert_says(&memlock["fix"], "ulimit -l");
        assert_eq!(report["registrar"].is_null(), limit == 0);
    }
}

#[test]
fn looks_at_the_folder_that_arenas_would_use() {
    let folder = tempfile::tempdir().unwrap();
    let report = json(pinhold("doctor").env("PINHOLD_DIR", folder.path()));
    assert_eq!(check(&report, "shm")["facts"]["path"], folder.path().to_str().unwrap());
    assert!(check(&report, "shm")["facts"]["total_bytes"].is_u64());
    let words = text(pinhold("doctor").env("PINHOLD_DIR", "/no\x1b[2Jwhere"));
    assert_says(&words, r"missing  /no\u{1b}[2Jwhere cannot hold arenas");
}

#[test]
fn names_settings_of_other_libraries_that_conflict() {
    let neighbours =
        |name, value| check(&json(pinhold("doctor").env(name, value)), "neighbours").clone();
    assert_eq!(neighbours("UCX_MEM_MMAP_HOOK_MODE", "bistro")["status"], "ok");
    for (name, value) in
        [("UCX_MEM_MMAP_HOOK_MODE", "Reloc"), ("FI_MR_CACHE_MONITOR", "userfaultfd")]
    {
        let found = neighbours(name, value);
        assert_eq!(found["status"], "limited");
        assert_says(&found["detail"], name);
        assert_says(&found["fix"], name);
    }
}
