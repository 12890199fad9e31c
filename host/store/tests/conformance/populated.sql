-- A row or two in every table, as the first schema has them. Every later one must keep them.
INSERT INTO messages VALUES
    (1, 'p', 'q', 't', 'x', 'one', '{"n":1}', '{"k":"v"}', NULL, 5, 6, 1, NULL),
    (2, 'p', 'q', 't_dlq', 'x', NULL, '{"n":"ü😀"}', NULL, '{"reason":"no"}', 5, 6, 2, 's');
INSERT INTO deliveries VALUES (1, 's', 'p', 'q', 't', 'x', 2, 99, 'why', ' guard');
INSERT INTO inbox VALUES (3, 'p', 'far', 't', 'x', 'three', '{}', '{}', '{}', 5, 500);
INSERT INTO state VALUES ('p', 'q', 'a', '1', 4), ('p', 'q', 'a ', '2', 4);
INSERT INTO pauses VALUES ('p', 's', '', '', 'because', 8);
INSERT INTO pipelines VALUES ('p', '{}');
INSERT INTO stages VALUES ('p', 's', '{}');
INSERT INTO components VALUES ('digest', 0, 'as'), ('digest', 1, 'm');
INSERT INTO deploys VALUES ('p', 's', 1, 'deploy', 'digest', '0.1', 'start', 9, 'file');
INSERT INTO recordings VALUES ('p', 's', 1, 2, '{}');
INSERT INTO reminders VALUES ('ab', 'p', 'out', 7, 1, 5, 'q', '{"k":"v"}', 'text/plain', 'body');
INSERT INTO tokens VALUES ('ci', 'digest', '["read"]', '["q"]', 3, 0);
INSERT INTO audit VALUES (1, 9, 'ci', 'Land', '{}', '');
UPDATE counters SET value = 1 WHERE name = 'deploys';
