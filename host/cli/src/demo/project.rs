//! The demo's project: a shop's till, in shell, and the branches that people want to land in it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub struct Branch {
    pub name: &'static str,
    pub lands: bool,
    subject: &'static str,
    files: &'static [(&'static str, &'static str)],
}

const MAIN: &[(&str, &str)] = &[
    (
        "test.sh",
        r#"expect() { [ "$1" = "$2" ] || { echo "FAIL $test: got '$1', expected '$2'"; exit 1; }; }
for file in lib/*.sh; do . "./$file"; done
for test in tests/*.sh; do . "./$test"; done
echo "all tests passed"
"#,
    ),
    ("lib/total.sh", "total() { echo $(($1 * $2)); }\n"),
    ("tests/total.sh", "expect \"$(total 3 250)\" 750\n"),
    ("lib/tax.sh", "tax() { echo $(($1 / 5)); }\n"),
    ("tests/tax.sh", "expect \"$(tax 1000)\" 200\n"),
    ("HOURS", "Open 9 to 5\n"),
];

pub const BRANCHES: &[Branch] = &[
    Branch {
        name: "discounts",
        lands: true,
        subject: "Add discounts",
        files: &[
            ("lib/discount.sh", "discount() { echo $(($1 - $1 * $2 / 100)); }\n"),
            ("tests/discount.sh", "expect \"$(discount 200 25)\" 150\n"),
        ],
    },
    Branch {
        name: "open-late",
        lands: true,
        subject: "Stay open until 8",
        files: &[("HOURS", "Open 9 to 8\n")],
    },
    Branch {
        name: "rename-tax",
        lands: true,
        subject: "Rename tax to vat",
        files: &[
            ("lib/tax.sh", "vat() { echo $(($1 / 5)); }\n"),
            ("tests/tax.sh", "expect \"$(vat 1000)\" 200\n"),
        ],
    },
    // It breaks the tests.
    Branch {
        name: "faster-total",
        lands: false,
        subject: "Add instead of multiplying",
        files: &[("lib/total.sh", "total() { echo $(($1 + $2)); }\n")],
    },
    Branch {
        name: "change",
        lands: true,
        subject: "Work out change",
        files: &[
            ("lib/change.sh", "change() { echo $(($1 - $2)); }\n"),
            ("tests/change.sh", "expect \"$(change 500 320)\" 180\n"),
        ],
    },
    Branch {
        name: "readme",
        lands: true,
        subject: "Add a README",
        files: &[("README", "A till. Test it with `sh test.sh`.\n")],
    },
    // It passes alone and merges cleanly, but calls the function that `rename-tax` renames.
    Branch {
        name: "gross-price",
        lands: false,
        subject: "Show prices with tax",
        files: &[
            ("lib/gross.sh", "gross() { part=$(tax \"$1\"); echo $(($1 + ${part:-0})); }\n"),
            ("tests/gross.sh", "expect \"$(gross 1000)\" 1200\n"),
        ],
    },
    Branch {
        name: "receipts",
        lands: true,
        subject: "Print receipts",
        files: &[
            ("lib/receipt.sh", "receipt() { echo \"$1: $(total \"$2\" \"$3\")\"; }\n"),
            ("tests/receipt.sh", "expect \"$(receipt tea 2 150)\" 'tea: 300'\n"),
        ],
    },
    // It changes the same line as `open-late`.
    Branch {
        name: "open-early",
        lands: false,
        subject: "Open at 7",
        files: &[("HOURS", "Open 7 to 5\n")],
    },
    Branch {
        name: "loyalty",
        lands: true,
        subject: "Give loyalty points",
        files: &[
            ("lib/points.sh", "points() { echo $(($1 / 100)); }\n"),
            ("tests/points.sh", "expect \"$(points 750)\" 7\n"),
        ],
    },
    Branch {
        name: "price-list",
        lands: true,
        subject: "Add a price list",
        files: &[("PRICES", "tea 150\ncake 250\n")],
    },
    Branch {
        name: "rounding",
        lands: true,
        subject: "Round cash to five",
        files: &[
            ("lib/round.sh", "round() { echo $((($1 + 2) / 5 * 5)); }\n"),
            ("tests/round.sh", "expect \"$(round 748)\" 750\n"),
        ],
    },
];

pub struct Project {
    remote: PathBuf,
}

impl Project {
    /// Makes `shop.git` in the folder, with `main` and every branch pushed to it.
    pub fn create(folder: &Path) -> Result<Self> {
        let clone = folder.join("shop");
        git(folder, &["init", "--bare", "--initial-branch=main", "shop.git"])?;
        git(folder, &["init", "--initial-branch=main", "shop"])?;
        commit(&clone, "Open the shop", MAIN)?;
        for branch in BRANCHES {
            git(&clone, &["switch", "--create", branch.name, "main"])?;
            commit(&clone, branch.subject, branch.files)?;
        }
        git(&clone, &["push", "--all", "../shop.git"])?;
        Ok(Self { remote: folder.join("shop.git") })
    }

    pub fn log(&self) -> Result<String> {
        git(&self.remote, &["log", "--oneline", "main"])
    }
}

fn commit(clone: &Path, subject: &str, files: &[(&str, &str)]) -> Result<()> {
    for (path, content) in files {
        let path = clone.join(path);
        std::fs::create_dir_all(path.parent().unwrap_or(clone))?;
        std::fs::write(path, content)?;
    }
    git(clone, &["add", "--all"])?;
    git(
        clone,
        &["-c", "user.name=Demo", "-c", "user.email=demo@example.invalid", "commit", "-m", subject],
    )
    .map(drop)
}

/// Runs without the user's configuration, which may sign commits or run hooks.
fn git(folder: &Path, args: &[&str]) -> Result<String> {
    let mut git = Command::new("git");
    git.env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .env("GIT_CONFIG_NOSYSTEM", "1");
    let output =
        git.current_dir(folder).args(args).output().context("cannot run git; is it installed?")?;
    ensure!(
        output.status.success(),
        "git {} failed: {}",
        args.join(" "),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
