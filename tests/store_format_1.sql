-- A store of format 1, with a paused, half-done job. Every later version must open it.
BEGIN TRANSACTION;
CREATE TABLE piggycron_jobs (
        task TEXT NOT NULL, job_key TEXT NOT NULL, id TEXT NOT NULL, slot REAL NOT NULL,
        due_at REAL, kwargs TEXT NOT NULL, failures INTEGER NOT NULL, begun_at REAL,
        error TEXT, former_key TEXT, PRIMARY KEY (task, job_key), UNIQUE (task, due_at, id)) WITHOUT ROWID;
INSERT INTO "piggycron_jobs" VALUES('mail','newsletter','18f6ecc795748ced00a41dc9',1.79888544313689064972e+09,1.79888544313689064972e+09,'{"to":"everyone"}',0,1.79888544316069245339e+09,NULL,NULL);
CREATE TABLE piggycron_progress (
        job TEXT NOT NULL, name TEXT NOT NULL, state TEXT NOT NULL, value TEXT,
        PRIMARY KEY (job, name)) WITHOUT ROWID;
INSERT INTO "piggycron_progress" VALUES('18f6ecc795748ced00a41dc9','b96c2b118c0c085d2f7f3d3e','done',NULL);
INSERT INTO "piggycron_progress" VALUES('18f6ecc795748ced00a41dc9','dc2ce6624f12f58d5fe72747','done','["a","b","c"]');
CREATE TABLE piggycron_runs (
        task TEXT NOT NULL, number BIGINT NOT NULL, job_key TEXT NOT NULL,
        due_at REAL NOT NULL, attempt INTEGER NOT NULL, run_trigger TEXT NOT NULL,
        started_at REAL NOT NULL, duration REAL, outcome TEXT NOT NULL,
        detail TEXT NOT NULL, PRIMARY KEY (task, number)) WITHOUT ROWID;
INSERT INTO "piggycron_runs" VALUES('mail',1,'newsletter',1.79888544313689064972e+09,1,'run_due',1.79888544316069245339e+09,3.2607859993731835857e-03,'stopped','paused; it goes on when resumed');
CREATE TABLE piggycron_site (
        version INTEGER NOT NULL PRIMARY KEY, secret TEXT NOT NULL, paused INTEGER NOT NULL,
        looked_at REAL, look_mode TEXT) WITHOUT ROWID;
INSERT INTO "piggycron_site" VALUES(1,'not-a-secret',0,1.79888544313796138766e+09,'run_due');
CREATE TABLE piggycron_tasks (
        name TEXT NOT NULL PRIMARY KEY, schedule TEXT NOT NULL, planned_at REAL NOT NULL,
        paused INTEGER NOT NULL, forced_key TEXT, runs BIGINT NOT NULL, running_job TEXT,
        job_key TEXT NOT NULL, due_at REAL NOT NULL, attempt INTEGER NOT NULL,
        run_trigger TEXT NOT NULL, started_at REAL, progressed_at REAL, progress TEXT,
        flagged TEXT, last_outcome TEXT, last_success REAL, idle_since REAL NOT NULL,
        alerts TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO "piggycron_tasks" VALUES('mail','',0.0,1,NULL,1,NULL,'newsletter',1.79888544313689064972e+09,1,'run_due',1.79888544316069245339e+09,1.79888544316424298279e+09,'1 of 3 items',NULL,'stopped',NULL,1.79888544316489219668e+09,'{}');
COMMIT;
