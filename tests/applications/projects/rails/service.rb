# What the league does with its players. The deploy leaves this file as it is.
require "logger"
require "stringio"
require "active_record"
require "active_support/core_ext"

LOG = StringIO.new
ActiveRecord::Base.logger = ActiveSupport::Logger.new(LOG)
ActiveRecord::Base.establish_connection(ENV.fetch("DATABASE_URL"))
Dir["lib/*.rb", "app/models/*.rb"].each { require_relative _1 }

def same(found, expected)
  raise "found #{found.inspect}, not #{expected.inspect}" unless found == expected
end

def fails(message)
  Player.transaction(requires_new: true) { yield }
rescue StandardError => error
  raise unless error.message.include?(message)
else
  raise "it did not fail with #{message}"
end

def statements
  LOG.string = +""
  yield
  LOG.string
end

def stored(name) = Player.find_by!(name: name).email

# Another model of the players, with the block's declarations above or below the attribute's.
def model_with(above: proc {}, below: proc {})
  Class.new(ActiveRecord::Base) do
    def self.name = "Player"
    extend AegisAttribute
    class_exec(&above)
    aegis_attribute :email, key: "pii"
    class_exec(&below)
  end
end

module Service
  extend self

  def put(name, email)
    Player.find_or_initialize_by(name: name).update!(email: email)
  end

  def resave(name)
    player = Player.find_by!(name: name)
    player.update!(score: player.score + 1)
  end

  def bulk_put(*changes)
    changes.each_slice(2) { |name, email| Player.where(name: name).update_all(email: email) }
  end

  def emails(prefix)
    Player.where("name LIKE ?", "#{prefix}%").flat_map { [_1.name, _1.email] }
  end

  def everyday(tag)
    ann = Player.new(name: "#{tag} ann", email: "ann@é.example")
    team = Team.create!(players: [ann, Player.new(name: "#{tag} bob", email: "100%s'?\\@b")])
    teams = Team.where(id: team.id)
    [teams, teams.preload(:players), teams.eager_load(:players)].each do |query|
      same query.first.players.map(&:email).sort, ["100%s'?\\@b", "ann@é.example"]
    end
    same Player.joins(:team).merge(teams).count, 2
    same team.players.last.dup.tap { _1.update!(name: "#{tag} copy") }.reload.email, "100%s'?\\@b"
    Player.transaction { ann.lock!.update!(email: nil) }
    same ann.reload.email, nil
    ann.update!(email: "")
    same stored(ann.name), ""
    team.reload.destroy!
  end

  # What PgpString can't do.
  def advanced(tag)
    mine = Player.where("name LIKE ?", "#{tag}%").order(:name)
    Player.insert_all(%w[a b].map { { name: "#{tag} #{_1}", email: "#{_1}@#{tag}" } })
    same mine.pluck(:email), ["a@#{tag}", "b@#{tag}"]
    same mine.email_is("B@#{tag}").pluck(:name), ["#{tag} b"]
    same mine.find_by(email: "a@#{tag}").name, "#{tag} a"
    same mine.reorder("players.email_plain DESC").first.name, "#{tag} b"
    Player.upsert_all([{ name: "#{tag} a", email: nil }, { name: "#{tag} b", email: "b" }], unique_by: :name)
    same mine.pluck(:email), [nil, "b"]
    team = Team.create!(players: mine.to_a)
    team.players.update_all(email: "mate")
    same team.players.reload.pluck(:email), %w[mate mate]
    team.destroy!
  end

  # Each check takes a row of its own, which the old version wrote.
  def rows(prefix)
    names = (0..).lazy.map { "#{prefix} #{_1}" }
    Checks.public_instance_methods.sort.each do |check|
      name = names.next
      send(check, Player.find_by!(name: name), "#{name}@x")
    end
  end

  # How often the search scanned the index.
  def index_scans(index, email)
    scans = -> { Player.connection.select_value("SELECT pg_stat_get_xact_numscans('#{index}'::regclass)") }
    Player.transaction do
      Player.connection.execute("SET LOCAL enable_seqscan = off")
      before = scans.call
      same Player.email_is(email).size, 1
      [(scans.call - before).to_s]
    end
  end
end

module Checks
  def loads(player, email)
    one = Player.where(id: player.id)
    same [player.email, player[:email], player.email_was, one.pick(:email)], [email] * 4
    same player.changed?, false
    same [one.select(:id), one.eager_load(:team), Player.unscoped.where(id: player.id)].map { _1.first.email }, [email] * 3
    same Player.find_by_sql(["SELECT * FROM players WHERE id = ?", player.id]).first.email, email
    same Player.email_is(email.upcase).to_a, [player]
    same player.as_json(only: %i[id email]), { "id" => player.id, "email" => email }
    same player.as_json(except: :email).keys.grep(/email/), []
    same statements { Player.limit(20).map(&:email) }.lines.size, 2
    fails("Select the primary key") { one.select(:name).first.email }
    same one.select(:name).first.as_json.keys.grep(/email/), []
  end

  def saves_another_attribute(player, email)
    same statements { player.update!(score: 1) }.match?(/email/), false
    same stored(player.name), email
  end

  def saves_every_column(player, email)
    settings = ActiveRecord::VERSION::MAJOR < 7 ? %i[partial_writes=] : %i[partial_updates= partial_inserts=]
    settings.each { Player.send(_1, false) }
    same Player.create!(name: "whole #{player.name}", email: email).reload.email, email
    player.update!(score: 1)
    same stored(player.name), email
    player.update!(email: nil)
    player.update!(score: 2)
    same stored(player.name), nil
  ensure
    settings.each { Player.send(_1, true) }
  end

  def tracks_changes(player, email)
    player.email << "y"
    same player.email_change, [email, "#{email}y"]
    player.save!
    same [player.saved_change_to_email?, player.changed?, stored(player.name)], [true, false, "#{email}y"]
  end

  def erases(player, _email)
    player.update!(email: nil)
    player.update!(score: 1) # The lock_version in memory is still the row's.
    same stored(player.name), nil
  end

  def forgets_a_failed_save(player, email)
    [nil, "lost"].each do |value|
      fails("undone") { player.update!(email: value) && raise("undone") }
      player.restore_attributes(%w[lock_version])
      player.update!(email: email, score: player.score + 1)
      same stored(player.name), email
    end
  end

  def refuses_a_stale_save(player, email)
    resave(player.name)
    fails("stale") { player.update!(email: nil) }
    stale = model_with(below: proc { self.record_timestamps = false }).find(player.id)
    resave(player.name)
    fails("stale") { stale.update!(email: nil) }
    same stored(player.name), email
  end

  def copies(player, email)
    player.dup.update!(name: "copy of #{player.name}")
    same stored("copy of #{player.name}"), email
  end

  def updates_from_sql(player, email)
    Player.where(email: email).update_all(email: Arel.sql("upper(players.email_plain)"))
    same stored(player.name), email.upcase
  end

  def upserts(player, email)
    Player.upsert({ name: player.name, score: 1 }, unique_by: :name)
    same stored(player.name), email
    Player.upsert({ name: player.name, email: "upserted" }, unique_by: :name)
    same stored(player.name), "upserted"
  end

  def upserts_nil(player, _email)
    Player.upsert({ name: player.name, email: nil }, unique_by: :name)
    same stored(player.name), nil
  end

  def logs_no_plaintext(player, _email)
    log = statements do
      player.update!(email: "private")
      Player.where(id: player.id).update_all(email: "private")
      Player.insert({ name: "beside #{player.name}", email: "private" })
      Player.email_is("private").load
    end
    same [log.include?("UPDATE"), log.include?("private")], [true, false]
  end

  def works_in_callbacks(player, email)
    [proc { self.email.nil? }, proc { !email? }, proc { self[:email].nil? }].each do |missing|
      model = model_with(above: proc { after_find(if: missing) { update!(email: "none") } })
      model.where(id: player.id).load
    end
    late = model_with(below: proc { before_update { self.email = email_was } }).find(player.id)
    fails("Put aegis_attribute below") { late.update!(email: "early") }
    halted = model_with(below: proc { before_update { throw :abort } }).find(player.id)
    Player.transaction { same halted.update(email: nil), false }
    same stored(player.name), email
    again = model_with(above: proc { after_update(if: -> { score.zero? }) { update!(score: 1) } })
    again.find(player.id).update!(email: nil)
    same stored(player.name), nil
  end

  def validates_uniqueness(player, email)
    model = model_with(below: proc { validates :email, uniqueness: true })
    same [model.new(email: email), model.find(player.id)].map(&:valid?), [false, true]
    caseless = model_with(below: proc { validates :email, uniqueness: { case_sensitive: false } })
    fails("for nil") { caseless.new(email: email).valid? }
  end

  def keeps_any_text(player, _email)
    texts = ["NULL", "", " {a,\"b\"} ", "\\x00", "é".encode("ISO-8859-1"), nil]
    names = texts.each_index.map { "text #{_1} of #{player.name}" }
    Player.insert_all!(names.zip(texts).map { |name, text| { name: name, email: text } })
    same names.map { stored(_1) }, texts.map { _1&.encode("UTF-8") }
    fails("null byte") { player.update!(email: "a\0b") }
  end

  def fails_where_it_is_bypassed(player, email)
    bare = Player.unscoped.where(id: player.id)
    fails("email_plain") { bare.update_all(email: "plain") }
    fails("email_plain") { bare.pluck(:email) }
    fails("email_plain") { Player.select(:email).load }
    fails("email_plain") { Player.order(:email).load }
    fails("email_plain") { player.update_column(:email, "plain") }
    fails("a String or nil") { Player.where(id: player.id).update_all(email: Player.arel_table[:name]) }
    fails("a String or nil") { Player.upsert({ name: player.name, email: Arel.sql("name") }, unique_by: :name) }
    same stored(player.name), email
  end
end
Service.extend Checks

# Each request and each reply is a line of words between tabs, where \N is nil.
$stdout.sync = true
$stdin.each_line(chomp: true) do |line|
  name, *arguments = line.force_encoding("UTF-8").split("\t", -1).map { _1 == "\\N" ? nil : _1 }
  LOG.string = +""
  result = Service.public_send(name, *arguments)
  words = %w[emails index_scans].include?(name) ? result : []
  puts ["ok", *words.map { _1 || "\\N" }].join("\t")
rescue StandardError => error
  puts "failed\t#{error.full_message(highlight: false).tr("\n", "\t")}"
end
