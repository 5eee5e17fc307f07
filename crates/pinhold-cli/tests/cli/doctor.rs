use pinhold_testkit::{FakeCuda, alone, assert_says, refuse_system_calls};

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

mod cuda {
    use super::*;

    #[test]
    fn reports_the_driver_its_gpus_and_dma_buf() {
        alone(|| {
            let Some(_) = FakeCuda::load() else { return };
            let report = |name, value| {
                let mut doctor = pinhold("doctor");
                doctor.env("LD_LIBRARY_PATH", FakeCuda::FOLDER).env_remove("CUDA_VISIBLE_DEVICES");
                let report = json(doctor.env(name, value));
                ["cuda", "gpu_direct"].map(|name| check(&report, name).clone())
            };
            let [cuda, direct] = report("FAKE_CUDA_DMA_BUF", "1");
            assert_eq!([&cuda["status"], &direct["status"]], ["ok", "ok"]);
            assert_says(&cuda["detail"], "CUDA 13.2; 0: Simulated GPU 0; 1: Simulated GPU 1");
            let second = serde_json::json!({
                "ordinal": 1, "name": "Simulated GPU 1", "gpu_direct": true, "dma_buf": true
            });
            assert_eq!(cuda["facts"]["devices"][1], second);

            let [_, direct] = report("FAKE_CUDA_DMA_BUF", "0");
            assert_says(&direct["detail"], "dma-buf on 0 of 2 GPUs");
            assert_eq!(direct["status"] == "ok", direct["facts"]["peermem"] == true);

            let [cuda, direct] = report("CUDA_VISIBLE_DEVICES", "");
            assert_eq!([&cuda["status"], &direct["status"]], ["missing", "missing"]);
            assert_says(&cuda["detail"], "CUDA finds no GPU");
            assert_says(&cuda["fix"], "CUDA_VISIBLE_DEVICES");
        });
    }
}
